site_name: pyrobnn
site_description: Turn any PyTorch network into a Bayesian one, and learn which inference to trust.
site_dir: out/site
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            merge_init_into_class: true
            show_bases: false
            filters: public
            docstring_options:
              warn_missing_types: false
nav:
  - Start:
      - index.md
      - choosing.md
      - pitfalls.md
      - from-laplace-torch.md
  - Using it:
      - models.md
      - likelihoods.md
      - diagnostics.md
      - command-line.md
      - sklearn.md
      - long-runs.md
      - saving.md
      - studies.md
      - compatibility.md
  - Methods:
      - laplace.md
      - laplace-diffusion.md
      - sghmc.md
      - px-sghmc.md
      - vi.md
      - learned-priors.md
      - certificates.md
      - continual.md
  - Results:
      - laplace-sensitivity.md
      - low-rank-results.md
      - learned-priors-results.md
  - Reference:
      - extending.md
      - architecture.md
      - api.md
