{{- if not .Values.auth.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "msa.keySecret" .)).data }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "msa.metadata" (dict "root" $ "role" "auth") | nindent 2 }}
data: {{ $kept | default (dict "admin-key" (printf "msa_%s" (randAlphaNum 43) | b64enc)) | toJson }}
{{- end }}
{{- if not .Values.tls.nodeSecret }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (include "msa.nodeSecret" .)).data }}
{{- if not $data }}
{{- $authority := genCA "msa-node-authority" 3650 }}
{{- $signed := genSignedCert "msa-node" nil (list "msa-node") 3650 $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "msa.metadata" (dict "root" $ "role" "node-tls") | nindent 2 }}
data: {{ toJson $data }}
{{- end }}
