"""What makes attention() work with the rest of torch: autograd, operators, transforms, DTensor, ONNX."""
