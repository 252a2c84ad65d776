include: _flores_yaml
task: steer_flores_de
dataset_kwargs: {language: de, name: German}
