#pragma once

// Under mpirun or srun, the processes of a job all run one program. Device d lives in process
// d % process_count(). With no launcher, this is process 0 of 1.
namespace shardwise {

int process_index();
int process_count();

// Returns once every process has called it. PeerError if one does not within SHARDWISE_TIMEOUT.
void barrier();

}  // namespace shardwise
