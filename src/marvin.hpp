// Marvin: N-dimensional convolutional nets on CUDA, cuBLAS and cuDNN, in one header. MIT licence.
#pragma once

// The layers register themselves, so each only has to be included.
#include "layers/activation.hpp"
#include "layers/batch_normalization.hpp"
#include "layers/concat.hpp"
#include "layers/convolution.hpp"
#include "layers/crop.hpp"
#include "layers/dropout.hpp"
#include "layers/elementwise.hpp"
#include "layers/file_data.hpp"
#include "layers/fixed_data.hpp"
#include "layers/group_normalization.hpp"
#include "layers/image_data.hpp"
#include "layers/inner_product.hpp"
#include "layers/loss.hpp"
#include "layers/lrn.hpp"
#include "layers/lstm.hpp"
#include "layers/permute.hpp"
#include "layers/placeholder_data.hpp"
#include "layers/pooling.hpp"
#include "layers/reshape.hpp"
#include "layers/roi_pooling.hpp"
#include "layers/sequence_generation.hpp"
#include "layers/slice.hpp"
#include "layers/softmax.hpp"
#include "layers/upsample.hpp"

// Running them.
#include "cli/command_line.hpp"
#include "embed/helpers.hpp"
#include "embed/net.hpp"
