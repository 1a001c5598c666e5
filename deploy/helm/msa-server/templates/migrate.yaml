{{- $own := dict "root" $ "role" "migrate" }}
{{- $sqlite := eq .Values.catalog.kind "sqlite" }}
# Runs before anything else changes, and stops an upgrade that would remove a shard that hasn't been drained.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "msa.metadata" $own | nindent 2 }}
  annotations:
    helm.sh/hook: {{ if not $sqlite }}pre-install,{{ end }}pre-upgrade,pre-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 1
  template:
    metadata:
      labels:
        {{- include "msa.selector" $own | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "msa.podBasics" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.gateway.nodeSelector }}
      tolerations: {{ toJson .Values.gateway.tolerations }}
      {{- if $sqlite }}
      # Beside the gateway, where the volume is.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "msa.selector" (dict "root" $ "role" "gateway") | nindent 18 }}
      {{- end }}
      containers:
        - name: migrate
          {{- include "msa.containerBasics" $own | nindent 10 }}
          command: [msa, migrate]
          env:
            - {name: MSA_SHARDS, value: {{ .Values.memory.shards | quote }}}
            {{- include "msa.catalogEnv" . | nindent 12 }}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            {{- if $sqlite }}
            - {name: data, mountPath: /data}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {}}
        {{- if $sqlite }}
        - {name: data, persistentVolumeClaim: {claimName: {{ include "msa.name" . }}-catalog}}
        {{- end }}
