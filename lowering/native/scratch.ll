; Lends kernels a large block to work in. XLA's own is mapped afresh in each call, and the page faults can take as long
; as the work. One block is kept between calls, marked so that the system takes its pages back when it needs them.
;
; A block has its size in its first bytes, and is lent from the next huge page on.

@kept = internal global ptr null

declare ptr @aligned_alloc(i64, i64)
declare i32 @madvise(ptr, i64, i32)

; `bytes` is a multiple of the huge page. It returns XLA's memory if there is no other.
define ptr @scratch_borrow(i64 %bytes, ptr %of_xla) nounwind {
start:
  %old = atomicrmw xchg ptr @kept, ptr null acquire
  %is_missing = icmp eq ptr %old, null
  br i1 %is_missing, label %allocate, label %measure
measure:
  %size = load i64, ptr %old
  %fits = icmp uge i64 %size, %bytes
  %old_memory = getelementptr i8, ptr %old, i64 HUGE_PAGE_BYTES
  br i1 %fits, label %end, label %allocate
allocate:
  call void @free(ptr %old)
  %total = add i64 %bytes, HUGE_PAGE_BYTES
  %new = call ptr @aligned_alloc(i64 HUGE_PAGE_BYTES, i64 %total)
  %has_failed = icmp eq ptr %new, null
  br i1 %has_failed, label %end, label %prepare
prepare:
  store i64 %bytes, ptr %new
  %new_memory = getelementptr i8, ptr %new, i64 HUGE_PAGE_BYTES
  call i32 @madvise(ptr %new_memory, i64 %bytes, i32 MADV_HUGEPAGE)
  br label %end
end:
  %memory = phi ptr [%old_memory, %measure], [%of_xla, %allocate], [%new_memory, %prepare]
  ret ptr %memory
}

define void @scratch_return(ptr %memory, i64 %bytes, ptr %of_xla) nounwind {
  %is_ours = icmp ne ptr %memory, %of_xla
  br i1 %is_ours, label %keep, label %end
keep:
  call i32 @madvise(ptr %memory, i64 %bytes, i32 MADV_FREE)
  %block = getelementptr i8, ptr %memory, i64 -HUGE_PAGE_BYTES
  %displaced = atomicrmw xchg ptr @kept, ptr %block acq_rel
  call void @free(ptr %displaced)
  br label %end
end:
  ret void
}
