include: _flores_yaml
task: steer_flores_de_prompted
dataset_kwargs: {language: de, name: German, prompted: true}
