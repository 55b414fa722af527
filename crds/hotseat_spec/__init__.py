"""What the operator, the server and the engine agree on: settings, assignments and status.

Each setting is declared here once; the CRD, the command-line flags and the reference page are made from it.
This package does no I/O beyond parsing the text it is given.
"""

GROUP = "hotseat.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "ModelServer"
PLURAL = "modelservers"
