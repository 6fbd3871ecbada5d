# conda env create -f environment.yml, from this folder. For a GPU, change pytorch-cpu to pytorch-gpu.
name: dialogbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu
  - numpy
  - matplotlib-base
  - jupyterlab
  - ipywidgets
  - papermill
  - pip
  - pip:
      - -e .[all]
