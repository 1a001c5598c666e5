{{- $wanted := dict }}
{{- if not .Values.auth.existingSecret }}
{{- $_ := set $wanted "MSA_AUTH_SECRET" (include "msa.keySecret" .) }}
{{- end }}
{{- if not .Values.tls.nodeSecret }}
{{- $_ := set $wanted "MSA_NODE_TLS_SECRET" (include "msa.nodeSecret" .) }}
{{- end }}
{{- $own := dict "root" $ "role" "secrets" }}
{{- $name := include "msa.objectName" $own }}

{{- /* One that Helm itself holds would be deleted if it weren't named here. */}}
{{- range $wanted }}
{{- $found := lookup "v1" "Secret" $.Release.Namespace . }}
{{- if dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found }}
---
apiVersion: v1
kind: Secret
type: {{ $found.type }}
metadata:
  {{- include "msa.metadata" (merge (dict "name" . "annotations" (dict "helm.sh/resource-policy" "keep")) $own) | nindent 2 }}
data: {{ toJson $found.data }}
{{- end }}
{{- end }}

{{- if $wanted }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $first := merge (dict "annotations" (merge (dict "helm.sh/hook-weight" "-2") $hook)) $own }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "msa.metadata" $first | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "msa.metadata" $first | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "msa.metadata" $first | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
# Nothing random is rendered, so every render is the same. This makes the Secrets, unless they are there.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "msa.metadata" (merge (dict "annotations" (merge (dict "helm.sh/hook-weight" "-1") $hook)) $own) | nindent 2 }}
spec:
  backoffLimit: 2
  ttlSecondsAfterFinished: 300
  template:
    {{- $values := include "msa.values" (dict "root" $ "role" "hooks") | fromYaml }}
    {{- $container := dict "name" "secrets" "command" (list "msa" "make-secrets") }}
    {{- $spec := dict "restartPolicy" "Never" "serviceAccountName" $name "automountServiceAccountToken" true }}
    {{- include "msa.pod" (merge (dict "values" $values "container" $container "variables" $wanted "spec" $spec) $own) | nindent 4 }}
{{- end }}
