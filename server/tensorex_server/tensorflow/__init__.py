"""TensorFlow's RecvTensor wire, served and called. Nothing here imports TensorFlow."""

SERVICE = "tensorflow.WorkerService"
