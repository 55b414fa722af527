apiVersion: v2
name: hotseat
description: Serves language models, and switches them inside running pods
type: application
version: 0.1.0
appVersion: 0.1.0
# Server pods use the preStop sleep action.
kubeVersion: ">=1.30.0-0"
