//go:build !unix

package conn

import "math"

func descriptorLimit() int64 { return math.MaxInt32 }
