include: _flores_yaml
task: steer_flores_fr_prompted
dataset_kwargs: {language: fr, name: French, prompted: true}
