#include "backends/pjrt/pjrt_backend.h"
