add_executable(mlp mlp.cpp)
target_link_libraries(mlp PRIVATE shardwise::shardwise)
add_test(NAME mlp_example COMMAND mlp)
