include: _flores_yaml
task: steer_flores_fr
dataset_kwargs: {language: fr, name: French}
