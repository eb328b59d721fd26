name: servebench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - fastapi>=0.110
  - httpx>=0.27
  - httpx-sse>=0.4.3
  - ipykernel>=6.29
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.2
  - matplotlib-base>=3.10
  - mistune>=3.0
  - msgspec>=0.19
  - numpy>=2.0
  - orjson>=3.10
  - pandas>=2.3
  - papermill>=2.6
  - psutil>=5.9
  - pyarrow>=17
  - pybase64>=1.4
  - scipy>=1.13
  - seaborn>=0.13.2
  - tqdm>=4.66
  - uvicorn>=0.30
  - xopen>=2.0.2
  - zstandard>=0.23
  # For the tests.
  - distributed
  - hypothesis
  - pypdf
  - pytest
  - pytest-xdist
  - simpy>=4.1
  - pip
  - pip:
      - playwright
      - -e .
