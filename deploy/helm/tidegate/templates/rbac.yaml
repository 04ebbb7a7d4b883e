{{- $name := include "tidegate.name" . }}
{{- $labels := include "tidegate.labels" (list . "gateway") }}
{{- $config := include "tidegate.config" . | fromYaml }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace) | toJson }}
{{- /* What lies outside the namespace is named after it, so that two releases cannot collide. */}}
{{- $longName := printf "%s-%s" .Release.Namespace $name }}

{{- /* The rules of each namespace's Role. The workloads are those that the config names. */}}
{{- $core := list "" }}
{{- $state := list $config.gateways.name }}
{{- $rules := dict .Release.Namespace (list
  (dict "apiGroups" $core "resources" (list "pods") "verbs" (list "list" "watch"))
  (dict "apiGroups" $core "resources" (list "configmaps") "verbs" (list "create"))
  (dict "apiGroups" $core "resources" (list "configmaps") "resourceNames" $state "verbs" (list "get" "update"))
  (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "create"))
  (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "resourceNames" $state "verbs" (list "get" "update"))
) }}
{{- range $model := $config.models }}
{{- range compact (list (dig "replicas" "kubernetes" nil .) (dig "prefill" "replicas" "kubernetes" nil .)) }}
  {{- $kind := coalesce (and .deployment "deployments") (and .statefulset "statefulsets") "leaderworkersets" }}
  {{- $groups := list (ternary "leaderworkerset.x-k8s.io" "apps" (eq $kind "leaderworkersets")) }}
  {{- $names := list (coalesce .deployment .statefulset .leaderworkerset) }}
  {{- $namespace := .namespace | default $.Release.Namespace }}
  {{- $_ := set $rules $namespace (concat (get $rules $namespace | default list) (list
    (dict "apiGroups" $core "resources" (list "pods") "verbs" (list "list" "watch" "patch" "delete"))
    (dict "apiGroups" $core "resources" (list "pods/log") "verbs" (list "get"))
    (dict "apiGroups" (list "autoscaling") "resources" (list "horizontalpodautoscalers") "verbs" (list "list" "watch"))
    (dict "apiGroups" $groups "resources" (list $kind) "resourceNames" $names "verbs" (list "list" "watch"))
    (dict "apiGroups" $groups "resources" (list (printf "%s/scale" $kind)) "resourceNames" $names "verbs" (list "get" "patch"))
  )) }}
  {{- if not (kindIs "invalid" $model.rollout) }}
    {{- /* To pause, resume and undo. A ReplicaSet's name cannot be known beforehand. */}}
    {{- $_ := set $rules $namespace (concat (get $rules $namespace) (list
      (dict "apiGroups" (list "apps") "resources" (list $kind) "resourceNames" $names "verbs" (list "patch"))
      (dict "apiGroups" (list "apps") "resources" (list "replicasets") "verbs" (list "list" "watch"))
      (dict "apiGroups" (list "apps") "resources" (list "replicasets/scale") "verbs" (list "patch"))
    )) }}
  {{- end }}
{{- end }}{{ end }}
{{- $lend := dig "gpus" "lend" nil $config | default list }}
{{- range ternary $lend (list $lend) (kindIs "slice" $lend) }}{{ with .kubernetes }}
  {{- $namespace := .namespace | default $.Release.Namespace }}
  {{- $_ := set $rules $namespace (append (get $rules $namespace | default list)
    (dict "apiGroups" (list "apps") "resources" (list "deployments/scale") "resourceNames" (list .deployment) "verbs" (list "get" "patch"))
  ) }}
{{- end }}{{ end }}
{{- $gpuHealth := $config.gpu_health | default dict }}
{{- if not (kindIs "invalid" $gpuHealth.remediation) }}
  {{- /* A Job's name cannot be known beforehand. */}}
  {{- $_ := set $rules .Release.Namespace (append (get $rules .Release.Namespace)
    (dict "apiGroups" (list "batch") "resources" (list "jobs") "verbs" (list "create" "get" "delete"))
  ) }}
{{- end }}
{{- if $gpuHealth.agent_port }}
  {{- /* The API server takes a node's events nowhere else. */}}
  {{- $_ := set $rules "default" (append (get $rules "default" | default list)
    (dict "apiGroups" $core "resources" (list "events") "verbs" (list "create"))
  ) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
{{- range $namespace, $own := $rules }}
{{- $role := ternary $name $longName (eq $namespace $.Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ quote $namespace }}
  labels: {{ $labels }}
rules:
  {{- range uniq $own }}
  - {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ quote $namespace }}
  labels: {{ $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects: {{ $subjects }}
{{- end }}
{{- if or $gpuHealth.agent_port $gpuHealth.node_notices }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $longName }}
  labels: {{ $labels }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  {{- if $gpuHealth.agent_port }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $longName }}
  labels: {{ $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $longName }}}
subjects: {{ $subjects }}
{{- end }}
