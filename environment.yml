# conda env create -f environment.yml && conda activate workbench
name: workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.14
  - anywidget>=0.9
  - cloudpickle>=3
  - filelock>=4
  - gymnasium>=1.4,<2
  - ipykernel>=7.4
  - ipywidgets>=8
  - joblib>=1.4
  - jupyterlab>=4.4
  - matplotlib-base>=3.8.4
  - numba>=0.63
  - numpy>=2.0
  - pandas>=2.2.2
  - pillow>=10.1
  - protobuf>=4.25
  - psutil>=5.9
  - pydantic>=2.12
  - python-xxhash>=3
  - pytorch>=2.11
  - ruamel.yaml>=0.18
  - safetensors>=0.4.5
  - scipy>=1.13
  - tqdm>=4.66
  - pip
  - pip:
      - --editable .
