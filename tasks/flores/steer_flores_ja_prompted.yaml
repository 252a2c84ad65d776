include: _flores_yaml
task: steer_flores_ja_prompted
dataset_kwargs: {language: ja, name: Japanese, prompted: true}
