include: _flores_yaml
task: steer_flores_zh_prompted
dataset_kwargs: {language: zh, name: Chinese, prompted: true}
