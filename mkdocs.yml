# The manual as a searchable site, which `make docs` builds with Zensical.
site_name: Paddock
site_description: Compare, serve and ship fine-tuned chat models on your own machines.
site_dir: build/manual
strict: true  # a link that leads nowhere fails the build

theme:
  font: false  # the reader's own, so that a page loads nothing from other sites
  features:
    - navigation.footer
    - navigation.sections
    - search.highlight
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - what-has-run.md
  - Guides:
      - Choosing and shipping a model:
          - guides/gate.md
          - guides/submissions.md
          - guides/adapters.md
          - guides/arena.md
          - guides/aliases.md
          - safety.md
          - guides/turns.md
          - guides/training.md
          - guides/pages.md
      - Building an app:
          - guides/clients.md
          - guides/chat.md
          - guides/structured-output.md
          - guides/thinking.md
          - guides/decisions.md
          - guides/retrieval.md
      - Running the platform:
          - guides/operations.md
          - guides/security.md
          - guides/backups.md
          - guides/gpu.md
          - guides/backends.md
          - guides/store.md
          - guides/cluster.md
          - guides/kubernetes.md
  - Explanations:
      - explanations/architecture.md
      - explanations/engine.md
      - explanations/quantization.md
      - explanations/ratings.md
      - explanations/sequential-tests.md
      - explanations/judges.md
      - performance.md
  - Reference:
      - reference/cli.md
      - reference/python.md
      - reference/http.md
      - reference/api.md
      - reference/protocols.md
      - reference/model-files.md
      - reference/models.md
      - reference/artifacts.md
      - reference/metrics.md
      - reference/limits.md
