site_name: pyrobnn
site_description: Turn any PyTorch network into a Bayesian one, and learn which inference to trust.
site_dir: out/site
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [style.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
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
            # What these leave out is no part of the public API; tests/test_public_api.py reads them.
            filters:
              - "!^_"
              - "!^(random_blocks|num_random|open_blocks|is_open_classifier|frozen_modules)$"
              - "!^(only_head_is_random|point_names|stored|bind|replace|with_weights|on_device)$"
              - "!^(with_stored_points|network|plan|provenance|rows|inputs|start)$"
              - "!^(run|descend|uses_valid|trains_statistics|kl_weight_at|predictive_settings|resumable)$"
              - "!^(draw|expand|having_seen|fingerprints|match|seen)$"
              - "!^(declaration|from_declaration|resolve|for_trained|factored|describe_bias)$"
              - "!^(free_names|target_units|standard_targets|raw_targets|state_dict|probe)$"
              - "!^(frame|features|wild_cells|targets|units|describe_target|keeps_fit|backed_off)$"
              - "!^(check_known|counted|hidden|missed|outcomes|observing|class_counts|labelled)$"
              - "!^(parts|derived_weights|readout|count_parameters|calibrated|draw_shape|drawn_outputs)$"
              - "!^(named|parameters|is_identified|traceable|require_network|site_name|leading|passes|networks|shifts_labels)$"
              - "!^(plain|plain_targets|mean_weight|bounds|find|censored_log_prob|last_hidden|dense_layers)$"
              - "!^(held_out|chains|for_target|with_settings|noting)$"
              - "!^(rank_of|center|root|settle|typical_values|holding|in_units_of|mean_and_noise)$"
            docstring_options:
              warn_missing_types: false
nav:
  - Start:
      - Installing: index.md
      - tutorial.md
      - choosing.md
      - pitfalls.md
      - glossary.md
  - Tasks:
      - A table: predict-a-table.md
      - A trained network: trained-networks.md
      - A Pyro model: pyro-models.md
      - large-models.md
      - Serving: serving.md
      - long-runs.md
      - from-laplace-torch.md
  - Methods:
      - map.md
      - laplace.md
      - laplace-diffusion.md
      - swag.md
      - mclmc.md
      - sghmc.md
      - px-sghmc.md
      - nuts.md
      - VI and low-rank VI: vi.md
      - ivon.md
      - learned-priors.md
      - certificates.md
      - continual.md
  - Reference:
      - models.md
      - likelihoods.md
      - networks.md
      - data.md
      - tables.md
      - diagnostics.md
      - command-line.md
      - sklearn.md
      - saving.md
      - studies.md
      - compatibility.md
      - extending.md
      - architecture.md
      - api.md
  - Evidence:
      - Summary: evidence/index.md
      - evidence/tables.md
      - evidence/trained-networks.md
      - evidence/laplace-sensitivity.md
      - evidence/diffusion.md
      - evidence/samplers.md
      - evidence/low-rank.md
      - evidence/learned-priors.md
      - evidence/speed.md
