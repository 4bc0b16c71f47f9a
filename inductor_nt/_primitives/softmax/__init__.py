from .op import softmax_gradient as softmax_gradient
