site_name: manyfit
site_description: Train many Keras models at once, on one copy of the data.
strict: true
theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another host.
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: {warnings: false}  # `fit` leaves Keras's arguments to Keras.
nav:
  - Guide:
      - index.md
      - guide/cross-validation.md
      - guide/tabular.md
      - guide/transfer-learning.md
      - guide/images.md
      - guide/gpus.md
      - guide/tuners.md
      - guide/multiprocessing.md
  - Training:
      - fit.md
      - results.md
      - runs.md
      - watching.md
      - engines.md
      - rewrites.md
      - search.md
      - populations.md
      - command.md
  - Data:
      - data.md
      - loading.md
      - images-and-records.md
      - sharing.md
  - Workers and hardware:
      - pool.md
      - what-travels.md
      - gpus.md
      - several-gpus.md
      - clusters.md
  - Looking up:
      - errors.md
      - reference.md
      - tested.md
      - benchmarks.md
  - Developing:
      - architecture.md
      - contributing.md
