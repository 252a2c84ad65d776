include: _flores_yaml
task: steer_flores_ko_prompted
dataset_kwargs: {language: ko, name: Korean, prompted: true}
