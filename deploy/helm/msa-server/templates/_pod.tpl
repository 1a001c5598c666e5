{{/*
Any pod of the release, with all that a platform may set on it. Besides `root` and `role`, it takes:
  values      as from msa.values
  container   what the one container has of its own: at least a name and a command
  variables   its variables by name, which `values.env` overrides
  volumes     each with its `mountPath` and maybe `readOnly`
  spec        further fields of the pod
*/}}
{{- define "msa.pod" -}}
{{- $root := .root }}
{{- $own := .values }}
{{- $selector := include "msa.selector" . | fromYaml }}
{{- $volumes := prepend (.volumes | default list) (dict "name" "scratch" "mountPath" "/tmp" "emptyDir" dict) -}}
metadata:
  labels:
    {{- include "msa.strings" (merge (deepCopy $selector) $own.podLabels) | nindent 4 }}
  {{- with $own.podAnnotations }}
  annotations:
    {{- include "msa.strings" . | nindent 4 }}
  {{- end }}
spec:
  {{- $spec := dict "automountServiceAccountToken" $root.Values.serviceAccount.automount "serviceAccountName" (include "msa.serviceAccount" $root) }}
  {{- $spec = merge $spec (pick $own "nodeSelector" "tolerations" "priorityClassName" "runtimeClassName" "initContainers") }}
  {{- range $name, $value := .spec }}
  {{- $_ := set $spec $name $value }}
  {{- end }}
  {{- $_ := set $spec "affinity" (merge (deepCopy $own.affinity) ($spec.affinity | default dict)) }}
  {{- range $name, $value := $spec }}
  {{- if or $value (kindIs "bool" $value) }}
  {{ $name }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  # Kubernetes would otherwise set MSA_* variables for any Service whose name begins with msa.
  enableServiceLinks: false
  {{- with $root.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ . | quote }}
    {{- end }}
  {{- end }}
  {{- $security := deepCopy $own.podSecurityContext }}
  {{- if not (kindIs "invalid" $root.Values.model.cache.group) }}
  {{- $_ := set $security "supplementalGroups" (append ($security.supplementalGroups | default list) $root.Values.model.cache.group) }}
  {{- end }}
  securityContext: {{ toJson $security }}
  topologySpreadConstraints: {{ include "msa.spread" (dict "values" $own "selector" $selector) }}
  containers:
    - image: {{ include "msa.image" (dict "root" $root "gpus" $own.gpus) | quote }}
      imagePullPolicy: {{ $root.Values.image.pullPolicy }}
      securityContext: {{ toJson $own.securityContext }}
      {{- toYaml (merge .container (dict "resources" $own.resources)) | nindent 6 }}
      {{- with $own.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      env:
        {{- $variables := merge (dict "HOME" "/tmp") .variables }}
        {{- range $name, $value := $own.env }}
        {{- $_ := set $variables $name $value }}
        {{- end }}
        {{- range $name, $value := $variables }}
        - {{ ternary $value (dict "value" (include "msa.text" $value)) (kindIs "map" $value) | merge (dict "name" $name) | toJson }}
        {{- end }}
      volumeMounts:
        {{- range $volumes }}
        - {{ toJson (pick . "name" "mountPath" "readOnly") }}
        {{- end }}
        {{- range $own.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    {{- /* One with only a name is a StatefulSet's claim. */}}
    {{- range concat $volumes ($own.extraVolumes | default list) }}
    {{- if omit . "name" "mountPath" "readOnly" }}
    - {{ toJson (omit . "mountPath" "readOnly") }}
    {{- end }}
    {{- end }}
{{- end }}

{{- define "msa.image" -}}
{{- $image := .root.Values.image }}
{{- $digest := ternary $image.digest $image.cudaDigest (empty .gpus) -}}
{{ $image.repository }}:{{ include "msa.text" ($image.tag | default .root.Chart.AppVersion) }}-{{ if .gpus }}cuda{{ else }}cpu{{ end }}
{{- with $digest }}@{{ . }}{{ end }}
{{- end }}

{{/* As JSON. The platform's own constraint on a topology takes the place of ours. */}}
{{- define "msa.spread" -}}
{{- $selecting := dict "labelSelector" (dict "matchLabels" .selector) }}
{{- $constraints := list }}
{{- $topologies := concat (list "kubernetes.io/hostname") (ternary (list "topology.kubernetes.io/zone") list .values.spreadOverZones) }}
{{- range .values.topologySpreadConstraints }}
{{- $constraints = append $constraints (ternary . (merge (deepCopy .) $selecting) (hasKey . "labelSelector")) }}
{{- $topologies = without $topologies .topologyKey }}
{{- end }}
{{- range $topologies }}
{{- $constraints = append $constraints (merge (dict "maxSkew" 1 "topologyKey" . "whenUnsatisfiable" "ScheduleAnyway") $selecting) }}
{{- end }}
{{- toJson $constraints }}
{{- end }}

{{/* At most one of a workload's pods is evicted at a time. None at all would block every drain of a host. */}}
{{- define "msa.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "msa.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "msa.selector" . | nindent 6 }}
{{- end }}
