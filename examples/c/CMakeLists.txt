cmake_minimum_required(VERSION 3.22)
project(train LANGUAGES C)

find_package(shardline 0.1 REQUIRED)
add_executable(train train.c)
target_link_libraries(train PRIVATE shardline::shardline)
