name: hidekit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pytorch-cpu>=2.11  # For an NVIDIA GPU, write pytorch-gpu here.
  - torchvision
  - pip
  - pip:
      - -e .[test]
