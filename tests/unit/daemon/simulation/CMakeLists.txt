add_library(simulated_cluster STATIC daemons.c jobs.c)
target_include_directories(simulated_cluster PUBLIC .)
target_link_libraries(simulated_cluster PUBLIC mu_supervisor)
add_unit_test(histories LINK simulated_cluster)

# Shows that the histories catch a mistake: builds them with `right` changed to `wrong` in a copy of
# one file, whose object takes the place of the library's, and expects `violation`.
function(add_mistake name path right wrong violation)
  set(original ${PROJECT_SOURCE_DIR}/${path})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} text)
  string(REPLACE "${right}" "${wrong}" changed "${text}")
  if(changed STREQUAL text)
    message(FATAL_ERROR "${path} no longer has `${right}`; update the mistake ${name}")
  endif()
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
  file(CONFIGURE OUTPUT ${folder}/${path} CONTENT "@changed@" @ONLY)
  add_executable(mistake_${name} histories.c ${folder}/${path} ${ARGN})
  target_include_directories(mistake_${name} BEFORE PRIVATE ${folder}/lib)
  target_link_libraries(mistake_${name} PRIVATE simulated_cluster)
  set_target_properties(mistake_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(test_histories mistake_${name})
  add_test(NAME unit.histories.${name} COMMAND mistake_${name})
  set_tests_properties(unit.histories.${name} PROPERTIES
    LABELS unit TIMEOUT 300 PASS_REGULAR_EXPRESSION "seed .*${violation}")
endfunction()

add_mistake(no_fence tests/unit/daemon/simulation/jobs.c
  "if (w->owner != j)" "if (!w->owner)" "two jobs write")
add_mistake(equals_fence lib/checkpoint/takeover.h
  "newcomer.nodes > owner.nodes" "newcomer.nodes >= owner.nodes" "a healthy job is fenced" jobs.c)
add_mistake(no_quorum daemon/node/supervisor.c
  "count < membership->quorum" "count < 1" "too few")
add_mistake(clock_runs_back daemon/node/supervisor.c
  "fmax(clock - supervisor->reading, 0)" "clock - supervisor->reading" "again")
add_mistake(stuck_node_is_awaited daemon/node/supervisor.c
  "stuck ? 0 : launch->id" "launch->id" "stops the other nodes")
add_mistake(follower_outlives_job daemon/node/supervisor_events.c
  "heartbeat->launch_id != supervisor->launch.id" "false" "again|stops the other nodes")
add_mistake(no_back_off daemon/node/strikes.c
  "count - 2" "-2" "one fault")
add_mistake(leader_is_always_right daemon/node/supervisor_events.c
  "count > 1 : they_know" "false : false" "one fault")
add_mistake(hung_mpirun_is_awaited daemon/node/supervisor.c
  "launch->death.happened" "false" "one fault")
