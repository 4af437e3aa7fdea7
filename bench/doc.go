// Package bench measures verbline through its public API, with the definitions
// of the OSU benchmarks. The verbline command is its usual front end.
//
// A run has two or more parties, called ranks as in MPI. Rank 0 is a listener in
// [Serve], and coordinates the run. The others call [Run] with its address and the
// same [Plan], and get a [Row] for each size.
package bench
