tailrace_library(engine
  SOURCES card_widths.cpp device_choice.cpp engine.cpp follower.cpp generator.cpp image_encoder.cpp inspection.cpp
          job.cpp mask_workers.cpp memory_plan.cpp node.cpp options.cpp outbox.cpp page_pool.cpp picture.cpp planned_card.cpp
          prefix_index.cpp rank.cpp rank_group.cpp request.cpp rope_positions.cpp scheduler.cpp step_loop.cpp
          step_message.cpp step_order.cpp step_runner.cpp tile_pool.cpp validation.cpp
  NEEDS tailrace_models tailrace_cluster tailrace_cpu tailrace_cuda Threads::Threads)
set_source_files_properties(node.cpp PROPERTIES COMPILE_DEFINITIONS TAILRACE_VERSION="${PROJECT_VERSION}")

# What other projects link: the public headers, and none of the private ones.
add_library(tailrace INTERFACE)
add_library(tailrace::tailrace ALIAS tailrace)
target_include_directories(tailrace INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_features(tailrace INTERFACE cxx_std_20)
target_link_libraries(tailrace INTERFACE tailrace_engine)
