# What coordinators keep in the store kubernetes://NAMESPACE. docs/stores.md has the format.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: entries.weightwire.dev
spec:
  group: weightwire.dev
  scope: Namespaced
  names:
    kind: Entry
    listKind: EntryList
    plural: entries
    singular: entry
    shortNames: [wwentry]
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: Part of the directory of weightwire's coordinators. Only they write it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [format]
              # Helm never upgrades this file, so a later format must fit it.
              x-kubernetes-preserve-unknown-fields: true
              properties:
                format:
                  description: The version of the format. A coordinator refuses a later one.
                  type: integer
                  minimum: 1
                data:
                  description: The content, in base64.
                  type: string
      additionalPrinterColumns:
        - {name: Format, type: integer, jsonPath: .spec.format}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
