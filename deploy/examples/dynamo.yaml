# Dynamo workers that read their weights from a peer in the same rack.
#
# With a kvTransferPolicy, Dynamo's operator puts the node's label into /etc/dynamo/topology/rack,
# which is where weightwire looks for its place. Install the chart as `weightwire` beside them.
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: smol
spec:
  experimental:
    kvTransferPolicy:
      domain: rack # One of weightwire's `topology_levels`.
      labelKey: example.com/rack # Whichever label your nodes have for that.
      enforcement: preferred
      preferredWeight: 0.5
  components:
    - name: frontend
      type: frontend
      replicas: 1
      podTemplate:
        spec:
          containers:
            - {name: main, image: dynamo-vllm-with-weightwire}
    - name: worker
      type: worker
      replicas: 8
      podTemplate:
        spec:
          enableServiceLinks: false
          containers:
            - name: main
              image: dynamo-vllm-with-weightwire # Dynamo's, after `pip install` of a clone.
              command: [python3, -m, dynamo.vllm]
              args: [--model, HuggingFaceTB/SmolLM2-135M-Instruct, --load-format, weightwire]
              env:
                - {name: WEIGHTWIRE_SERVER, value: "weightwire:8001"}
                - {name: WEIGHTWIRE_TOKEN_FILE, value: /var/run/weightwire/token}
                - {name: WEIGHTWIRE_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                - {name: WEIGHTWIRE_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              resources:
                limits: {nvidia.com/gpu: 1}
              volumeMounts:
                - {name: weightwire, mountPath: /var/run/weightwire, readOnly: true}
          volumes:
            - {name: weightwire, secret: {secretName: weightwire}}
