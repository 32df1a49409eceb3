apiVersion: v2
name: weightwire
description: Coordinators, and optional seeds, that get model weights into the processes that need them
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
