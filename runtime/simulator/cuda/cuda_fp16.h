#pragma once
#include "narrow_float.h"

SIM_NARROW_FLOAT(__half, half, half)
typedef __half half;
