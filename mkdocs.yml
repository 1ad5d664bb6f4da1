site_name: pytest-alma
site_description: Convert, check and time PyTorch models in pytest.
site_dir: build/site
strict: true
use_directory_urls: false  # so that the pages also open from a folder
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the default fonts come from a network
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [wide.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - tutorial.md
  - Guides:  # hooks.py appends any guide that is not listed
      - guides/optimize.md
      - guides/choose-a-conversion.md
      - guides/keep-quality.md
      - guides/ship-a-file.md
      - guides/gate-pull-requests.md
      - guides/sentence-transformers.md
      - guides/diffusers.md
      - guides/whisper.md
      - guides/language-models.md
      - guides/training.md
      - guides/size-a-deployment.md
      - guides/add-a-conversion.md
      - guides/migrate.md
  - failures.md
  - Reference:
      - reference/install.md
      - reference/settings.md
      - reference/commands.md
      - reference/api.md
      - reference/inputs.md
      - reference/conversions.md
      - catalogue.md
      - reference/backends.md
      - reference/parts.md
      - reference/search.md
      - reference/optimize.md
      - reference/saved-models.md
      - reference/gate.md
      - reference/ci.md
      - reference/generation.md
      - reference/training.md
      - reference/reports.md
      - reference/results.md
  - Method:
      - method/timing.md
      - method/checks.md
      - method/gate.md
      - figures.md
      - gpu.md
  - architecture.md
