//go:build !linux

package conn

import (
	"net"
	"time"
)

func silentFor(*net.TCPConn) time.Duration { return 0 }
