// A stub of Apple's header for the cross-link check.
#pragma once

typedef struct __IOSurface* IOSurfaceRef;
