; Runs the parts of a loop nest on XLA's thread pool.
;
; Each thread has a seat with a range of parts. It runs those first, so that it meets the same data in each nest, and
; then takes from the other seats. The kernel's own thread has seat 0. It never waits for a helper to start, so a busy
; pool only makes it slower. A helper stays for the next nest, and leaves when the kernel ends or has long been serial.
; One may start after the kernel has ended, so the last to leave frees the team.

; The padding gives what different threads write lines of the cache of its own.
%Team = type {ptr, ptr, ptr, ptr, i64, i64, [10 x i64], i64, [15 x i64], i64, i64, [14 x i64], [0 x %Seat]}
;             job  its three arguments  threads, seats in use  parts done   members, is closed
%Seat = type {i64, i64, ptr, i64, [12 x i64]}
;             end << 32 | next, is taken, team, number
%Handle = type {ptr, ptr}  ; XLA's call frame, and the team once there is one

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)

; Calls the function at `position` of XLA_FFI_Api with a context and two more fields. True if that succeeds.
define internal i1 @ask(ptr %frame, i64 %position, i64 %size, ptr %first, ptr %second) nounwind {
  %arguments = alloca {i64, ptr, ptr, ptr, ptr}
  %api_field = getelementptr ptr, ptr %frame, i64 2
  %context_field = getelementptr ptr, ptr %frame, i64 3
  %api = load ptr, ptr %api_field
  %context = load ptr, ptr %context_field
  %sized = insertvalue {i64, ptr, ptr, ptr, ptr} zeroinitializer, i64 %size, 0
  %with_context = insertvalue {i64, ptr, ptr, ptr, ptr} %sized, ptr %context, 2
  %with_first = insertvalue {i64, ptr, ptr, ptr, ptr} %with_context, ptr %first, 3
  %complete = insertvalue {i64, ptr, ptr, ptr, ptr} %with_first, ptr %second, 4
  store {i64, ptr, ptr, ptr, ptr} %complete, ptr %arguments
  %function_field = getelementptr ptr, ptr %api, i64 %position
  %function = load ptr, ptr %function_field
  %error = call ptr %function(ptr %arguments)
  %is_fine = icmp eq ptr %error, null
  br i1 %is_fine, label %end, label %discard
discard:
  %of_error = insertvalue {i64, ptr, ptr} {i64 24, ptr null, ptr null}, ptr %error, 2
  store {i64, ptr, ptr} %of_error, ptr %arguments
  %destroy_field = getelementptr ptr, ptr %api, i64 8  ; XLA_FFI_Error_Destroy
  %destroy = load ptr, ptr %destroy_field
  call void %destroy(ptr %arguments)
  br label %end
end:
  ret i1 %is_fine
}

define internal ptr @open(ptr %frame) nounwind {
  %answer = alloca i64
  store i64 1, ptr %answer
  call i1 @ask(ptr %frame, i64 18, i64 32, ptr %answer, ptr null)  ; XLA_FFI_ThreadPool_NumThreads
  %in_pool = load i64, ptr %answer
  %threads = call i64 @llvm.umax.i64(i64 %in_pool, i64 1)
  %end = getelementptr %Team, ptr null, i64 0, i32 12, i64 %threads
  %bytes = ptrtoint ptr %end to i64
  %team = call ptr @calloc(i64 1, i64 %bytes)
  %threads_field = getelementptr %Team, ptr %team, i64 0, i32 4
  %members = getelementptr %Team, ptr %team, i64 0, i32 9
  store i64 %threads, ptr %threads_field
  store i64 1, ptr %members
  ret ptr %team
}

define internal void @leave(ptr %team) nounwind {
  %members = getelementptr %Team, ptr %team, i64 0, i32 9
  %before = atomicrmw sub ptr %members, i64 1 acq_rel
  %is_last = icmp eq i64 %before, 1
  br i1 %is_last, label %last, label %end
last:
  call void @free(ptr %team)
  br label %end
end:
  ret void
}

define internal i1 @holds_a_part(i64 %range) alwaysinline nounwind {
  %next = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %holds = icmp ult i64 %next, %end
  ret i1 %holds
}

; Runs what is left at one seat. The job is read only after a part is claimed, since until then it may change.
define internal void @drain(ptr %team, ptr %seat) nounwind {
start:
  br label %look
look:
  %count = phi i64 [0, %start], [%more, %run]
  %seen = load atomic i64, ptr %seat monotonic, align 8
  %is_worth_it = call i1 @holds_a_part(i64 %seen)
  br i1 %is_worth_it, label %claim, label %stop
claim:
  %range = atomicrmw add ptr %seat, i64 1 acquire
  %is_claimed = call i1 @holds_a_part(i64 %range)
  br i1 %is_claimed, label %run, label %stop
run:
  %part = and i64 %range, 4294967295
  %job = load {ptr, ptr, ptr, ptr}, ptr %team
  %function = extractvalue {ptr, ptr, ptr, ptr} %job, 0
  %arguments = extractvalue {ptr, ptr, ptr, ptr} %job, 1
  %results = extractvalue {ptr, ptr, ptr, ptr} %job, 2
  %scratch = extractvalue {ptr, ptr, ptr, ptr} %job, 3
  call void %function(ptr %arguments, ptr %results, ptr %scratch, i64 %part)
  %more = add i64 %count, 1
  br label %look
stop:
  %was_idle = icmp eq i64 %count, 0
  br i1 %was_idle, label %end, label %report
report:
  %done = getelementptr %Team, ptr %team, i64 0, i32 7
  atomicrmw add ptr %done, i64 %count release
  br label %end
end:
  ret void
}

define internal void @work(ptr %team, i64 %own) nounwind {
start:
  %seats_field = getelementptr %Team, ptr %team, i64 0, i32 5
  %seats = load atomic i64, ptr %seats_field monotonic, align 8
  br label %visit
visit:
  %step = phi i64 [0, %start], [%next, %visit]
  %unwrapped = add i64 %own, %step
  %number = urem i64 %unwrapped, %seats
  %seat = getelementptr %Team, ptr %team, i64 0, i32 12, i64 %number
  call void @drain(ptr %team, ptr %seat)
  %next = add i64 %step, 1
  %goes_on = icmp ult i64 %next, %seats
  br i1 %goes_on, label %visit, label %end
end:
  ret void
}

define internal void @help(ptr %seat) nounwind {
  %is_taken = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %team_field = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %number_field = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %team = load ptr, ptr %team_field
  %number = load i64, ptr %number_field
  %closed_field = getelementptr %Team, ptr %team, i64 0, i32 10
  br label %busy
busy:
  call void @work(ptr %team, i64 %number)
  br label %look
look:
  %spins = phi i64 [0, %busy], [%more, %idle], [%more, %give_way]
  %range = load atomic i64, ptr %seat monotonic, align 8
  %has_work = call i1 @holds_a_part(i64 %range)
  br i1 %has_work, label %busy, label %idle
idle:
  call void asm sideeffect "PAUSE", ""()
  %more = add i64 %spins, 1
  %closed = load atomic i64, ptr %closed_field monotonic, align 8
  %is_open = icmp eq i64 %closed, 0
  %is_patient = icmp ult i64 %more, 4000  ; about 0.1 ms
  %stays = and i1 %is_open, %is_patient
  %since_yield = and i64 %more, 63
  %has_spun = icmp eq i64 %since_yield, 0
  %leaves = xor i1 %stays, true
  %is_due = or i1 %has_spun, %leaves
  br i1 %is_due, label %give_way, label %look
give_way:  ; the system may have woken it on the kernel's own processor
  call i32 @sched_yield()
  br i1 %stays, label %look, label %end
end:
  store atomic i64 0, ptr %is_taken release, align 8
  call void @leave(ptr %team)
  ret void
}

define internal void @recruit(ptr %frame, ptr %team, i64 %number) nounwind {
  %seat = getelementptr %Team, ptr %team, i64 0, i32 12, i64 %number
  %is_taken = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %taken = load atomic i64, ptr %is_taken acquire, align 8
  %is_free = icmp eq i64 %taken, 0
  %is_a_helpers = icmp ne i64 %number, 0
  %is_wanted = and i1 %is_free, %is_a_helpers
  br i1 %is_wanted, label %call, label %end
call:
  %team_field = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %number_field = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %members = getelementptr %Team, ptr %team, i64 0, i32 9
  store atomic i64 1, ptr %is_taken monotonic, align 8
  store ptr %team, ptr %team_field
  store i64 %number, ptr %number_field
  atomicrmw add ptr %members, i64 1 monotonic
  %will_come = call i1 @ask(ptr %frame, i64 17, i64 40, ptr @help, ptr %seat)  ; XLA_FFI_ThreadPool_Schedule
  br i1 %will_come, label %end, label %refused
refused:
  call void @leave(ptr %team)
  br label %end
end:
  ret void
}

; Calls `function` for each part, and returns when all have ended.
define void @team_run(ptr %handle, ptr %function, i64 %parts, ptr %arguments, ptr %results, ptr %scratch) nounwind {
start:
  %team_field = getelementptr %Handle, ptr %handle, i64 0, i32 1
  %frame = load ptr, ptr %handle
  %existing = load ptr, ptr %team_field
  %is_first = icmp eq ptr %existing, null
  br i1 %is_first, label %first, label %publish
first:
  %new = call ptr @open(ptr %frame)
  store ptr %new, ptr %team_field
  br label %publish
publish:
  %team = phi ptr [%existing, %start], [%new, %first]
  %with_function = insertvalue {ptr, ptr, ptr, ptr} poison, ptr %function, 0
  %with_arguments = insertvalue {ptr, ptr, ptr, ptr} %with_function, ptr %arguments, 1
  %with_results = insertvalue {ptr, ptr, ptr, ptr} %with_arguments, ptr %results, 2
  %job = insertvalue {ptr, ptr, ptr, ptr} %with_results, ptr %scratch, 3
  store {ptr, ptr, ptr, ptr} %job, ptr %team
  %threads_field = getelementptr %Team, ptr %team, i64 0, i32 4
  %seats_field = getelementptr %Team, ptr %team, i64 0, i32 5
  %done = getelementptr %Team, ptr %team, i64 0, i32 7
  %threads = load i64, ptr %threads_field
  %seats = call i64 @llvm.umin.i64(i64 %threads, i64 %parts)
  store atomic i64 %seats, ptr %seats_field monotonic, align 8
  store atomic i64 0, ptr %done monotonic, align 8
  br label %deal
deal:
  %number = phi i64 [0, %publish], [%following, %deal]
  %next = phi i64 [0, %publish], [%end, %deal]
  %following = add i64 %number, 1
  %scaled = mul i64 %parts, %following
  %end = udiv i64 %scaled, %seats
  %high = shl i64 %end, 32
  %range = or i64 %high, %next
  %seat = getelementptr %Team, ptr %team, i64 0, i32 12, i64 %number
  store atomic i64 %range, ptr %seat release, align 8
  call void @recruit(ptr %frame, ptr %team, i64 %number)
  %goes_on = icmp ult i64 %following, %seats
  br i1 %goes_on, label %deal, label %join
join:
  call void @work(ptr %team, i64 0)
  br label %wait
wait:
  %spins = phi i64 [0, %join], [%more, %spin], [0, %give_way]
  %finished = load atomic i64, ptr %done acquire, align 8
  %is_over = icmp eq i64 %finished, %parts
  br i1 %is_over, label %return, label %spin
spin:
  call void asm sideeffect "PAUSE", ""()
  %more = add i64 %spins, 1
  %is_patient = icmp ult i64 %more, 1000
  br i1 %is_patient, label %wait, label %give_way
give_way:  ; the helper may be waiting for this processor
  call i32 @sched_yield()
  br label %wait
return:
  ret void
}

define void @team_close(ptr %handle) nounwind {
  %team_field = getelementptr %Handle, ptr %handle, i64 0, i32 1
  %team = load ptr, ptr %team_field
  %was_alone = icmp eq ptr %team, null
  br i1 %was_alone, label %end, label %close
close:
  %closed = getelementptr %Team, ptr %team, i64 0, i32 10
  store atomic i64 1, ptr %closed monotonic, align 8
  call void @leave(ptr %team)
  br label %end
end:
  ret void
}
