apiVersion: v2
name: kvrelay
description: Serves a language model with prefill and decode on separate nodes.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
