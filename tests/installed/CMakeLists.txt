# An outside project, built against an installed copy of the library.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES CXX)

find_package(shardwise 0.1 REQUIRED)
add_executable(mlp ../../examples/mlp.cpp)
target_link_libraries(mlp PRIVATE shardwise::shardwise)
