# `mkdocs serve` shows the manual. `make lint` builds it, and fails on a broken link or anchor.
site_name: Tidegate
site_dir: build/site
strict: true
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]

markdown_extensions:
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # GitHub's anchors

nav:
  - Home: README.md
  - Guides:
      - guides/try-it.md
      - guides/existing-vllm.md
      - guides/managed-replicas.md
      - guides/kubernetes.md
      - guides/rollouts.md
      - guides/plan.md
      - guides/replay.md
      - guides/calibration.md
      - guides/tenants.md
      - guides/agents.md
      - guides/batches.md
      - guides/hosted-providers.md
      - guides/several-gateways.md
      - guides/upgrading.md
      - guides/load-testing.md
      - guides/ci-gate.md
      - guides/gpu-health.md
      - guides/gpu-remediation.md
      - guides/gpu-training.md
      - guides/gpu-repair.md
      - guides/on-call.md
      - guides/alerts.md
  - Concepts:
      - concepts/model-units.md
      - concepts/on-time.md
      - concepts/admission.md
      - concepts/routing.md
      - concepts/continuation.md
      - concepts/retries.md
      - concepts/liveness.md
      - concepts/autoscaling.md
      - concepts/rollouts.md
      - concepts/several-gateways.md
      - concepts/gpu-health.md
      - concepts/architecture.md
  - Reference:
      - Interfaces:
          - Config: reference/config.md
          - Commands: reference/cli.md
          - reference/clients.md
          - reference/stored-responses.md
          - reference/resumable-streams.md
          - reference/batches.md
          - Admin API: reference/admin-api.md
          - Metrics: reference/metrics.md
      - Deploying:
          - reference/gateway.md
          - reference/tls-and-cors.md
          - reference/limits.md
          - reference/replicas.md
          - reference/rollout-providers.md
          - reference/other-servers.md
          - reference/hosted-providers.md
          - reference/aliases-and-fallbacks.md
          - reference/helm-chart.md
          - reference/kubernetes-nodes.md
          - reference/several-gateways.md
          - reference/takeover.md
      - Large deployments:
          - reference/adapters.md
          - reference/data-parallel.md
          - reference/leaderworkerset.md
          - reference/kv-events.md
          - reference/prefill.md
      - Operating:
          - reference/runbook.md
          - reference/orders.md
          - reference/console.md
          - reference/webhook.md
          - reference/doctor.md
          - reference/tenants.md
      - Exact rules:
          - reference/profiles.md
          - reference/admission.md
          - reference/continuation.md
          - reference/retries.md
          - reference/liveness.md
          - reference/autoscaling.md
          - reference/sleeping.md
          - reference/gpu-types.md
          - reference/lending.md
          - reference/rollouts.md
      - Tools:
          - reference/plan.md
          - reference/traffic.md
          - reference/replay.md
          - reference/load-testing.md
          - reference/gpu-health.md
          - reference/gpu-remediation.md
          - reference/gpu-training.md
  - benchmarks.md
  - glossary.md
