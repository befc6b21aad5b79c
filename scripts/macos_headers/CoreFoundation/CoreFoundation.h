// A stub of Apple's header for the cross-link check, with only what metal-cpp uses.
#pragma once

#include <dispatch/dispatch.h>

#include <cassert>
#include <cmath>
#include <cstring>

typedef double CFTimeInterval;
