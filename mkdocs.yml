site_name: lightning-text-buckets
exclude_docs: |
  /hooks.py
  __pycache__/
hooks: [docs/hooks.py]
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py:SharedDescriptions]
            docstring_options: {warnings: false}
            filters: ["!^_"]
            heading_level: 3
            inherited_members: [batching]
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Start: [tutorial.md, own_module.md, migrating.md]
  - DataModules: [classification.md, token_classification.md, question_answering.md, embedding.md, seq2seq.md, causal_lm.md, preferences.md, datasets.md, own_task.md]
  - Data: [corpora.md, long_rows.md, formats.md, urls.md, columns.md, tokenizers.md, streaming.md, cache.md]
  - Batching: [policies.md, packing.md]
  - Training: [models.md, callbacks.md, predictions.md, hydra.md, hydra_project.md, trust.md, troubleshooting.md]
  - Many devices: [distributed.md, clusters.md]
  - Reference: [api.md, benchmarks.md, architecture.md, CHANGELOG.md]
