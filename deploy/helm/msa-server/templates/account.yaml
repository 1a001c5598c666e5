{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "msa.metadata" (dict "root" $ "role" "account" "name" (include "msa.serviceAccount" $) "annotations" .Values.serviceAccount.annotations) | nindent 2 }}
{{- end }}
