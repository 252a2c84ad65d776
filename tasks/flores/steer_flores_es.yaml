include: _flores_yaml
task: steer_flores_es
dataset_kwargs: {language: es, name: Spanish}
