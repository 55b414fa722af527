"""A real S3 server, MinIO, on loopback."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import boto3
import httpx
import pytest

from tests.support.server import wait_for

USER, PASSWORD = "tester", "not-a-secret"


class S3:
    def __init__(self, url):
        self.env = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_DEFAULT_REGION": "us-east-1",
            # Nothing of the user's, and no search for a cloud's credentials.
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.Session(USER, PASSWORD, region_name="us-east-1").client("s3", endpoint_url=url)
        self.client.create_bucket(Bucket="models")

    def upload(self, folder, name):
        for path in folder.iterdir():
            self.client.put_object(Bucket="models", Key=f"{name}/{path.name}", Body=path.read_bytes())
        return f"s3://models/{name}"


@contextmanager
def running_s3(folder):
    if not shutil.which("minio"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs minio on the PATH (conda-forge: minio-server)")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = ["minio", "server", "--quiet", "--address", address, "--certs-dir", folder / "certs", folder / "data"]
    process = subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL)

    def is_up():
        assert process.poll() is None
        try:
            return httpx.get(f"http://{address}/minio/health/cluster", trust_env=False).is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(is_up)
        yield S3(f"http://{address}")
    finally:
        process.kill()
        process.wait()
