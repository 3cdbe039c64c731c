#pragma once

// All of the public interface.
#include "shardwise/dtype.h"
#include "shardwise/error.h"
#include "shardwise/io.h"
#include "shardwise/loops.h"
#include "shardwise/manual.h"
#include "shardwise/mesh.h"
#include "shardwise/metrics.h"
#include "shardwise/nn.h"
#include "shardwise/ops.h"
#include "shardwise/optim.h"
#include "shardwise/plan.h"
#include "shardwise/processes.h"
#include "shardwise/random.h"
#include "shardwise/sharding.h"
#include "shardwise/tensor.h"
#include "shardwise/transforms.h"
