"""Where eager's group norm differs between releases of torch."""

import torch

# Whether CUDA's kernel normalises half precision with the mean and the inverse deviation as it has stored them.
CUDA_GROUP_NORM_ROUNDS_STATISTICS = torch.__version__ < "2.13"
