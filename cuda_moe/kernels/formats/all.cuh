// Every decoder. The host selects one by name, so an unknown format fails to compile.
#pragma once

#include "formats/affine.cuh"
#include "formats/dense.cuh"
#include "formats/fp4.cuh"
#include "formats/fp8.cuh"
#include "formats/gguf.cuh"
