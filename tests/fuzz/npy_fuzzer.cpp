#include "support.h"

void shardwise::fuzz::take(std::string_view input) { load_and_read(write_file("x.npy", input)); }
