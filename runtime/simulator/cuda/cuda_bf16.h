#pragma once
#include "cuda_fp16.h"

SIM_NARROW_FLOAT(__nv_bfloat16, bfloat16, bfloat)
typedef __nv_bfloat16 nv_bfloat16;
