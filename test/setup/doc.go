// Package setup tests the promise that dialling and listening work wherever TCP
// would, and reach RDMA wherever that would work. A connection that falls back to
// TCP is counted, and gives the true reason.
package setup
